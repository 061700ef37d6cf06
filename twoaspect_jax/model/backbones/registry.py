"""Every backbone by name: the built-in ones, and those that a user's own code adds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from flax import nnx

from twoaspect_jax.errors import UserError
from twoaspect_jax.model.spec import IMAGENET_MEAN, IMAGENET_STD, Colour, ModelSpec

Keys = Mapping[str, str | tuple[str, ...] | None]


@dataclass(frozen=True, eq=False)
class Backbone:
    """All that is known of a backbone. docs/extending.md has an example.

    `build(rngs=rngs)` gives a module that turns normalised [frames, size, size, 3] images into a
    [frames, rows, columns, channels] feature map.

    `keys` rewrites a PyTorch file's keys into the module's attribute names. Each regular expression
    is replaced in turn. None drops the keys that it matches, and a tuple of replacements splits
    their tensors evenly along the first axis.
    """

    build: Callable[..., nnx.Module]
    channels: int
    weights: str | None = None  # the default ones: a file or a Hugging Face id
    keys: Keys = field(default_factory=dict)
    image_size: int = 224
    mean: Colour = IMAGENET_MEAN
    std: Colour = IMAGENET_STD
    smallest_image: int = 1
    patch_size: int = 1  # the image's size must be a multiple of it
    depth: int = 0  # blocks after any of which it can be cut; if set, `build` also takes `depth`
    can_average: bool = False  # if set, `build` also takes `averaged`, for model.averaged_blocks

    def check(self, spec: ModelSpec) -> None:
        name, size = spec.backbone, spec.image_size
        wanted = f"0 to {self.depth} with {name}" if self.depth else f"0: {name} cannot be cut"
        spec.require(0 <= spec.backbone_blocks <= self.depth, "backbone_blocks", wanted)
        spec.require(size >= self.smallest_image, "image_size", f"{self.smallest_image} or more")
        wanted = f"a multiple of {self.patch_size} with {name}"
        spec.require(size % self.patch_size == 0, "image_size", wanted)

    def create(self, spec: ModelSpec, rngs: nnx.Rngs) -> nnx.Module:
        self.check(spec)
        sizes = {"depth": spec.backbone_blocks or self.depth} if self.depth else {}
        sizes |= {"averaged": spec.averaged_blocks} if self.can_average else {}
        return self.build(**sizes, rngs=rngs)


class UnknownBackbone(UserError):
    pass


BUILT_IN: dict[str, Backbone] = {}  # filled by this package's __init__
FAMILIES: dict[str, Callable[[str], Backbone | None]] = {}  # whose names spell out their sizes
_added: dict[str, Backbone] = {}


def register_backbone(name: str, backbone: Backbone) -> None:
    """A model saves only this name. Registering it again replaces the entry."""
    if name in BUILT_IN:
        raise UserError(f"The backbone {name!r} is built in; register yours under another name.")
    _added[name] = backbone


def all_backbones() -> dict[str, Backbone]:
    return BUILT_IN | _added


def is_users_own(name: str) -> bool:
    return name in _added


def look_up(name: str) -> Backbone | None:
    found = [all_backbones().get(name), *(family(name) for family in FAMILIES.values())]
    return next(filter(None, found), None)


def find_backbone(name: str) -> Backbone:
    if entry := look_up(name):
        return entry
    raise UnknownBackbone(
        f"The backbone {name!r} is not one of {', '.join([*all_backbones(), *FAMILIES])}. If it is "
        "your own, name the file that registers it: --code FILE.py, or code= in Python."
    )

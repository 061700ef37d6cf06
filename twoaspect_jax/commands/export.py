"""Write a model folder with a model card, ready to share or to upload to Hugging Face."""

from argparse import ArgumentParser, Namespace

from twoaspect_jax.commands import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "--out", type=options.local_path, required=True, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--onnx", action="store_true", help="add model.onnx, which runs without JAX"
    )
    options.add_code(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.files import write_text
    from twoaspect_jax.reports.model_card import model_card
    from twoaspect_jax.weights.loading import load_model
    from twoaspect_jax.weights.saved import write_model_folder

    model = load_model(arguments.model)
    card, graph = model_card(model, arguments.model), None
    if arguments.onnx:
        from twoaspect_jax.inference.onnx_graph import onnx_graph

        graph = onnx_graph(model)
    write_model_folder(model, arguments.out)
    write_text(arguments.out / "README.md", card)
    if graph:
        (arguments.out / "model.onnx").write_bytes(graph)
    print(f"Wrote {arguments.out}.")

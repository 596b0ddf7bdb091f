"""The commands that take an export as well as a run. For an export, they import nothing that trains."""

import json
from argparse import Namespace

from wcacl_fast.workflows.opening import open_model


def predict(arguments: Namespace) -> None:
    from wcacl_fast.workflows.predict import write_predictions

    opened, names = open_model(arguments.run, arguments.overrides, arguments.blend), arguments.tasks
    names = names[0] if len(names) == 1 else names
    write_predictions(
        opened, names, arguments.file, arguments.out, arguments.format, arguments.copy, arguments.top
    )


def serve(arguments: Namespace) -> None:
    from wcacl_fast.workflows.serve import Limits, serve

    def announce(url: str) -> None:
        print(json.dumps({"url": url}) if arguments.json else f"Serving at {url}", flush=True)

    opened = open_model(arguments.run, arguments.overrides, arguments.blend)
    limits = Limits(arguments.max_body, arguments.max_rows, arguments.max_queue)
    serve(opened, arguments.run.resolve().name, arguments.host, arguments.port, limits, announce)

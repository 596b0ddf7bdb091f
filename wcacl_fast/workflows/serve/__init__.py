"""`wcacl serve`: a run or an export behind HTTP."""

import socket
from collections.abc import Callable
from importlib.util import find_spec

from wcacl_fast.errors import InputError
from wcacl_fast.workflows.opening import Opened
from wcacl_fast.workflows.serve.answerer import Answerer
from wcacl_fast.workflows.serve.queries import Limits

__all__ = ["Limits", "serve"]


def serve(
    opened: Opened, name: str, host: str, port: int, limits: Limits, announce: Callable[[str], None]
) -> None:
    """Announces its URL once the model is loaded. After SIGTERM or Ctrl-C, it answers what it has taken."""
    if not all(map(find_spec, ("prometheus_client", "starlette", "uvicorn"))):
        raise InputError("Serving needs the extra `serve`: in the project's clone, pip install '.[serve]'.")
    import uvicorn

    from wcacl_fast.workflows.serve.app import make_app

    with listening(host, port) as listener:
        app = make_app(Answerer(opened), name, limits)
        # The log of accesses would show whatever a client puts in a URL.
        config = uvicorn.Config(app, access_log=False, log_config=None, lifespan="off", ws="none")
        announce(url_of(listener))
        uvicorn.Server(config).run([listener])


def listening(host: str, port: int) -> socket.socket:
    if not host:  # such as a variable that was never set. To a socket it means every address
        raise InputError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].rstrip(".")
        raise InputError(
            f"cannot listen on port {port} of {host}: {cause}. Give another --port or --host."
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

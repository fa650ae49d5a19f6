"""Prints the public surface as JSON: `python tests/surface.py CHECKOUT`. It runs on any release."""

import dataclasses
import inspect
import json
import runpy
import sys
import typing
from pathlib import Path
from unittest.mock import MagicMock

import typer


def signature(function):
    return [
        f"{each.name} {each.kind.name} {'_empty' if each.default is each.empty else repr(each.default)}"
        for each in inspect.signature(function).parameters.values()
    ]


def public_class(cls):
    if issubclass(cls, Exception):
        return {"bases": {base.__name__: True for base in cls.__mro__}}
    members = [name for name in dir(cls) if not name.startswith("_") or name in ("__enter__", "__exit__")]
    found = {"call": signature(cls)}
    for name in members:
        found[name] = signature(member) if inspect.isfunction(member := getattr(cls, name)) else True
    return found


def default_of(field):
    return "an object" if hasattr(field.default, "model_dump") else repr(field.default)


def flags(command):
    """Describes each flag by its name, and the arguments in their order."""
    parameters, found = inspect.signature(command.callback).parameters, {"arguments": []}
    for each in command.params:
        kind = str(typing.get_args(parameters[each.name].annotation)[0]).replace("._local", "")
        if each.param_type_name == "argument":
            found["arguments"].append(f"{each.name} {kind}")
        else:
            for name in (*each.opts, *each.secondary_opts):
                found[name] = f"{kind} {'required' if each.required else repr(each.default)} {each.envvar}"
    return found


def surface(checkout):
    sys.path[:0] = [str(checkout)]
    import specfast
    from specfast.cli import app
    from specfast.server import app as server
    from specfast.settings import Settings

    apps, make = [], server.FastAPI
    server.FastAPI = lambda **options: apps.append(make(**options)) or apps[-1]
    server.make_app(MagicMock(), MagicMock())
    found = {
        "names": {name: public_class(getattr(specfast, name)) for name in specfast.__all__},
        "settings": {name: repr(value) for name, value in dataclasses.asdict(Settings()).items()},
        "commands": {name: flags(each) for name, each in typer.main.get_command(app).commands.items()},
        "routes": {f"{method} {route.path}": True for route in apps[0].routes for method in route.methods},
        "bodies": {
            body.__name__: {name: default_of(field) for name, field in body.model_fields.items()}
            for body in (server.ChatBody, server.TextBody)
        },
        "scripts": {},
    }
    sys.path[:0] = [str(checkout / "benchmarks")]
    for script in sorted(checkout.glob("benchmarks/*.py")):
        if "__main__" in script.read_text():
            found["scripts"][script.name] = flags(typer.main.get_command(runpy.run_path(script)["app"]))
    return found


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    print(json.dumps(surface(checkout), indent=1).replace(str(checkout), "."))

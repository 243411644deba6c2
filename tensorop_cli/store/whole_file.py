"""Writing a file that holds no tensor, such as a picture: it appears whole or not at all."""

import os

from tensorop_cli.core.errors import MachineError
from tensorop_cli.formats.base.output import flush, keep_permissions
from tensorop_cli.formats.base.staging import Stagings, remove


def is_stream(path: str) -> bool:
    """Whether it is a pipe, a device or an open descriptor, none of which can be replaced."""
    is_descriptor = path.startswith(("/dev/std", "/dev/fd/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


def write_whole_file(path: str, content: bytes) -> None:
    try:
        if is_stream(path):
            with open(path, "ab") as stream:
                stream.write(content)
        else:
            _replace(os.path.realpath(path), content)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MachineError(f"cannot write {path}: {error.strerror or error}") from None


def _replace(target: str, content: bytes) -> None:
    with Stagings() as stagings:
        staged = stagings.beside(target).new_path()
        stagings.callback(remove, staged)
        with open(staged, "xb") as file:
            file.write(content)
        flush(staged)
        if os.path.exists(target):
            keep_permissions(target, staged)
        os.replace(staged, target)

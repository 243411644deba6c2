"""A job's outputs, which appear whole and together or not at all."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tensorop_cli.core.errors import InputError, MachineError
from tensorop_cli.core.layout import Layout, Shape
from tensorop_cli.core.text import format_bytes, format_list
from tensorop_cli.formats.base.format import Target
from tensorop_cli.formats.base.output import COPY_BYTES, Options, Output, Slot, StagedFile
from tensorop_cli.formats.base.staging import Staging, Stagings
from tensorop_cli.formats.registry import COMPRESSIONS, WRITABLE, OpenFiles, load_class
from tensorop_cli.store.streams import StreamOutput
from tensorop_cli.store.targets import is_stream
from tensorop_cli.tensors.flat import write_error
from tensorop_cli.tensors.tensor import Tensor

_IN_PLACE = " or ".join(each.name for each in WRITABLE if each.adds_in_place and not each.is_folder)
"""The formats that are copied unless --in-place is given. A folder never is."""


class PendingOutputs:
    """Where a job leaves its finished files, for another process to publish.

    Such a job changes no target, so it can be run twice or given up. `markers` names the
    publisher's staging in each folder.
    """

    def __init__(self) -> None:
        self.markers: dict[str, str] = {}
        self.replaceable: frozenset[Slot] = frozenset()
        self.files: list[StagedFile] = []

    def beside(self, path: str) -> Staging:
        parent = os.path.dirname(path)
        return Staging(parent, self.markers[parent])


class Transaction(ExitStack):
    """Leaving it without `commit` changes no target and leaves no temporary file.

    Tensors are written with no lock held. Jobs take turns only to commit. `stagings`, where
    given, is shared with other transactions and is the caller's to close. Given `PendingOutputs`,
    the commit only leaves staged files there, for `publish_staged`.
    """

    def __init__(
        self,
        outputs: Sequence[tuple[Target, Layout]],
        *,
        force: bool,
        in_place: bool,
        compress: str | None,
        provenance: Mapping[str, object],
        stagings: Stagings | PendingOutputs | None = None,
    ) -> None:
        super().__init__()
        self._options = Options(force, in_place, compress, provenance)
        if isinstance(stagings, PendingOutputs):
            self._options = self._options._replace(replaceable=stagings.replaceable)
        self._parts = ExitStack()
        self._stagings = stagings or self._parts.enter_context(Stagings())
        self._warnings: list[str] | None = None
        self._unwritten = {target for target, _ in outputs}
        by_file: dict[tuple[str, bool], dict[Target, Layout]] = {}
        for target, layout in outputs:
            stream = is_stream(target.path)
            path = target.path if stream else os.path.realpath(target.path)
            dense = Layout.dense(layout.dtype, layout.shape)
            by_file.setdefault((path, stream), {})[target] = dense
        self.callback(self._clean_up)
        self._files: list[Output] = []
        self._streams: list[StreamOutput] = []
        self._outputs: dict[Target, Output | StreamOutput] = {}
        # Every job takes its turns in one order, so no two wait for each other.
        for (path, stream), layouts in sorted(by_file.items()):
            output = _new_output(path, layouts, self._options, self._stagings)
            if stream:
                self._streams.append(StreamOutput(output))
            else:
                self._files.append(output)
            self._outputs |= dict.fromkeys(layouts, self._streams[-1] if stream else output)

    def check(self) -> list[str]:
        """Refuse now what would fail later. Touches nothing, and returns warnings."""
        if self._warnings is None:
            warnings = self._check_flags()
            for stream in self._streams:
                warnings += stream.check()
            for file in self._files:
                warnings += _check_place(file) + file.check_tensors()
                file.check_existing()
            self._check_space()
            self._warnings = warnings
        return list(self._warnings)

    def create(self, target: Target, chunk_hint: Shape | None) -> Tensor:
        """A dense tensor to fill. Tiles of the shape `chunk_hint` will write whole chunks."""
        self.check()
        self._unwritten.remove(target)
        output = self._outputs[target]
        if isinstance(output, StreamOutput):
            return output.create()
        with _writing(output):
            return output.create(target, chunk_hint)

    def commit(self) -> None:
        assert not self._unwritten, "every target is created before the commit"
        # What a pipe has taken cannot be called back, and it may close early: so it goes first.
        for stream in self._streams:
            stream.send()
        if isinstance(self._stagings, Stagings):
            _publish(self._files, self._stagings)
            return
        for file in self._files:
            with _writing(file):
                self._stagings.files.append(file.stage())

    def shared_markers(self) -> list[str]:
        """A new file beside each output that other machines can help to write."""
        shared = [file for file in self._files if file.has_many_writers]
        return [self._stagings.beside(file.path).marker for file in shared]

    def _clean_up(self) -> None:
        # Pending outputs are removed by their publisher.
        ours = bool(self._outputs) and isinstance(self._stagings, Stagings)
        with _signals_held(ours), self._parts:
            for output in (*self._files, *self._streams):
                self._parts.callback(output.close)

    def _check_flags(self) -> list[str]:
        compress = self._options.compress
        if self._options.in_place and not any(file.format.adds_in_place for file in self._files):
            raise InputError(
                f"--in-place adds to an {_IN_PLACE} file without copying it, and no output is one",
                "Leave it out. To replace a file, the input too, pass --force.",
            )
        if compress is None:
            return []
        if compress not in COMPRESSIONS:
            raise InputError(
                f"unknown compression {compress!r}", f"Use {format_list(COMPRESSIONS, 'or')}."
            )
        able = [file for file in self._files if file.format.compressions]
        if not able:
            suffixes = sorted(each.suffixes[0] for each in WRITABLE if each.compressions)
            raise InputError(
                "--compress needs an output that can be compressed",
                f"Write to {format_list(suffixes, 'or')}.",
            )
        for file in able:
            if compress not in file.format.compressions:
                raise InputError(
                    f"{file.name} is {file.format}, which cannot hold {compress}",
                    f"Use --compress {format_list(file.format.compressions, 'or')}.",
                )
        plain = [file for file in self._files if not file.format.compressions]
        return [f"{file.name} is not compressed: {file.format} has no such form" for file in plain]

    def _check_space(self) -> None:
        needs = [(os.path.dirname(file.path), file.space_needed()) for file in self._files]
        needs += [(stream.folder, stream.layout.nbytes) for stream in self._streams]
        by_device: dict[int, int] = {}
        for folder, count in needs:
            device = os.stat(folder).st_dev
            needed = by_device[device] = by_device.get(device, 0) + count
            disk = os.statvfs(folder)
            # Some network file systems report no size at all.
            if disk.f_blocks and needed > (free := disk.f_bavail * disk.f_frsize):
                hint = "Free some space, or write elsewhere."
                if any(file.format.adds_in_place and file.existing_size() for file in self._files):
                    hint += f" Adding to an {_IN_PLACE} file copies it first,"
                    hint += " unless --in-place is given."
                if any(stream.folder == folder for stream in self._streams):
                    hint += " Output to a pipe waits in the folder that TMPDIR names."
                raise MachineError(
                    f"writing the output takes {format_bytes(needed)} of disk space, "
                    f"and {folder} has {format_bytes(free)} free",
                    hint,
                )


def publish_staged(
    staged: Sequence[StagedFile], stagings: Stagings, announce: Callable[[Mapping[str, str]], None]
) -> None:
    """Publish them together or not at all. Only a format that `merges_many` takes several.

    Just before, `announce` is told the staged file that each path will be renamed from.
    """
    by_file: dict[str, list[StagedFile]] = {}
    for each in staged:
        by_file.setdefault(each.path, []).append(each)
    with ExitStack() as stack:
        files = []
        for path, own in sorted(by_file.items()):
            layouts = {target: layout for each in own for target, layout in each.layouts.items()}
            replaceable = frozenset(
                (path, target.key)
                for each in own
                for target in each.layouts
                if each.options.force or (path, target.key) in each.options.replaceable
            )
            options = own[0].options._replace(force=False, replaceable=replaceable)
            files.append(stack.enter_context(_new_output(path, layouts, options, stagings)))
            files[-1].staged_files = own
        _publish(files, stagings, lambda: announce({file.path: file.finished for file in files}))


def _publish(
    files: Sequence[Output], stagings: Stagings, announce: Callable[[], None] = lambda: None
) -> None:
    for file in files:
        file.release_inputs()
    with ExitStack() as turns:
        for file in files:
            with _writing(file):
                if file.takes_turns:
                    turns.enter_context(stagings.beside(file.path).turn(file.path))
                    turns.callback(file.close)
                file.prepare()
        announce()
        for file in files:
            file.confirm()
        with _signals_held(len(files) > 1 or any(file.takes_turns for file in files)):
            for file in files:
                with _writing(file):
                    file.publish()


def _new_output(
    path: str,
    layouts: Mapping[Target, Layout],
    options: Options,
    stagings: Stagings | PendingOutputs,
) -> Output:
    first, *others = layouts
    for other in others:
        if other.format != first.format:
            raise InputError(f"{first.path} and {other.path} are one file, in two formats")
    kind: type[Output] = load_class(first.format.output)
    return kind(path, layouts, options, OpenFiles(COPY_BYTES), stagings.beside)


def _check_place(file: Output) -> list[str]:
    folder = os.path.dirname(file.path)
    if not os.path.isdir(folder):
        raise InputError(f"cannot write {file.name}: there is no folder {folder}", "Make it first.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"cannot write {file.name}: the folder {folder} is read-only",
            "An output is made beside its target and then renamed. Write to another folder.",
        )
    try:
        status = os.stat(file.path)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot write {file.name}: {error.strerror}") from None
    if (is_folder := os.path.isdir(file.path)) != file.format.is_folder:
        raise InputError(f"cannot write {file.name}: it is {'a folder' if is_folder else 'a file'}")
    if not os.access(file.path, os.W_OK):
        raise InputError(f"{file.name} is read-only", "Make it writable, or write elsewhere.")
    in_place = file.options.in_place and file.format.adds_in_place
    if status.st_nlink > 1 and not is_folder and not in_place:
        return [f"{file.name} has other hard links, which keep the old contents"]
    return []


@contextmanager
def _writing(file: Output) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # h5py raises either for a full disk.
        raise write_error(file.name, error) from None


@contextmanager
def _signals_held(needed: bool) -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM over a few renames or removals that belong together."""
    if not needed or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

"""Keys of an HDF5 file that are other names for something else."""

from h5py import h5l

from tensorop_cli.core.errors import TensorOpError
from tensorop_cli.store.formats.hdf5_files import LIBRARY_ERRORS, open_file


def is_indirect(path: str, key: str) -> bool:
    """Whether the key passes through a soft or external link, or names a virtual dataset."""
    parts = [part.encode(errors="surrogateescape") for part in key.split("/")]
    try:
        with open_file(path) as file:
            for depth in range(1, len(parts) + 1):
                name = b"/".join(parts[:depth])
                if not file.id.links.exists(name):
                    return False
                if file.id.links.get_info(name).type != h5l.TYPE_HARD:
                    return True
            return bool(getattr(file[name], "is_virtual", False))
    except (TensorOpError, *LIBRARY_ERRORS):
        return False  # Whatever uses the key will meet the error, and report it.

"""One netCDF file of plain data: versioned, checksummed and written atomically."""

import hashlib
import io
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from sm_latent.errors import DataError
from sm_latent.fitting.storage.codec import Arrays, decode, encode

FORMAT, VERSION = "sm_latent", 3
_HDF5 = b"\x89HDF\r\n\x1a\n"


def write(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Replace the file in one step, so that it is always either the old one or the new."""
    import h5netcdf

    arrays: Arrays = {}
    manifest = json.dumps(encode(content, arrays), allow_nan=False)
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs["format"], file.attrs["format_version"] = FORMAT, VERSION
        file.attrs["manifest"], file.attrs["sha256"] = manifest, _digest(manifest, arrays)
        for name, array in arrays.items():
            axes = {f"axis{axis}_{length}": length for axis, length in enumerate(array.shape)}
            for axis in sorted(axes.keys() - file.dimensions.keys()):
                file.dimensions[axis] = axes[axis]
            file.create_variable(name, tuple(axes), array.dtype, array)

    target = writable(path)
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as stream:
            stream.write(buffer.getbuffer())
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def writable(path: str | os.PathLike[str]) -> Path:
    """The file behind `path`, once its directory is known to take new files."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {path}: it is a directory or a device, not a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {target.parent} is read-only.")
    return target


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    import h5netcdf

    with Path(path).expanduser().open("rb") as stream:
        if (head := stream.read(len(_HDF5))) != _HDF5:
            raise damaged(path, "it is cut short") if _HDF5.startswith(head) else _foreign(path)
        stream.seek(0)
        try:
            with h5netcdf.File(stream, "r") as file:
                _check_format(path, file.attrs)
                manifest, digest = file.attrs["manifest"], file.attrs["sha256"]
                arrays = {name: np.asarray(one[...]) for name, one in file.variables.items()}
        except (DataError, MemoryError):
            raise
        except Exception as error:  # HDF5 reports damage under many types.
            raise damaged(path, f"the reader said: {error}") from error
    if digest != _digest(manifest, arrays):
        raise damaged(path, "its checksum does not match")
    return decode(json.loads(manifest), arrays)


def damaged(path: str | os.PathLike[str], detail: str) -> DataError:
    return DataError(f"{path} is truncated or damaged ({detail}). Restore it from a copy.")


def _foreign(path: str | os.PathLike[str]) -> DataError:
    return DataError(f"{path} is not an sm_latent file: `Fit.save` did not write it.")


def _check_format(path: str | os.PathLike[str], attributes: Any) -> None:
    if str(attributes.get("format")) != FORMAT:
        raise _foreign(path)
    if (version := int(attributes["format_version"])) > VERSION:
        raise DataError(
            f"{path} has format version {version}, which is newer than this release reads "
            f"({VERSION}). Upgrade sm_latent."
        )


def _digest(manifest: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].astype(arrays[name].dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()

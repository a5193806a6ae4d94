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

FilePath = str | os.PathLike[str]
FORMAT, VERSION = "sm_latent", 3
_HDF5 = b"\x89HDF\r\n\x1a\n"


def write(path: FilePath, content: dict[str, Any]) -> None:
    """Replace the file in one step, so that it is always either the old one or the new."""
    import h5netcdf

    arrays: Arrays = {}
    manifest = json.dumps(encode(content, arrays), allow_nan=False)
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs["format"], file.attrs["format_version"] = FORMAT, VERSION
        file.attrs["manifest"], file.attrs["sha256"] = manifest, _digest(manifest, arrays)
        for name, array in arrays.items():
            axes = [f"axis{axis}_{length}" for axis, length in enumerate(array.shape)]
            file.create_variable(name, axes, data=array)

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


def writable(path: FilePath) -> Path:
    """The file behind `path`, once its directory is known to take new files."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {path}: it is a directory or a device, not a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {target.parent} is read-only.")
    return target


def read(path: FilePath) -> dict[str, Any]:
    import h5netcdf

    foreign = DataError(f"{path} is not an sm_latent file: `Fit.save` did not write it.")
    with Path(path).expanduser().open("rb") as stream:
        if not _HDF5.startswith(stream.read(len(_HDF5))):  # A file may be cut short even of this.
            raise foreign
        stream.seek(0)
        try:
            with h5netcdf.File(stream, "r") as file:
                if str(file.attrs.get("format")) != FORMAT:
                    raise foreign
                if (version := int(file.attrs["format_version"])) > VERSION:
                    raise DataError(
                        f"{path} has format version {version}, which is newer than this release "
                        f"reads ({VERSION}). Upgrade sm_latent."
                    )
                manifest = file.attrs["manifest"]
                arrays = {name: np.asarray(one[...]) for name, one in file.variables.items()}
                if file.attrs["sha256"] != _digest(manifest, arrays):
                    raise ValueError("its checksum does not match")
        except (DataError, MemoryError):
            raise
        except Exception as error:  # HDF5 reports damage under many types.
            raise DataError(
                f"{path} is truncated or damaged ({error}). Restore it from a copy."
            ) from error
    return json.loads(manifest, object_hook=lambda node: decode(node, arrays))


def _digest(manifest: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(manifest.encode())
    for _, array in sorted(arrays.items()):
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()

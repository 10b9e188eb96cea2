"""Rows of Parquet and Arrow files, a few at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow.parquet

from bitlathe.core.calibration.cells import without_nulls

_BATCH_ROWS = 256
_BATCH_ROWS_WITH_BYTES = 4  # which may be pictures of several MB each


def read_columnar(stream: IO[bytes], parquet: bool) -> Iterator[dict[str, Any]]:
    try:
        for batch in _batches(stream, parquet):
            # Dates and the like are never the text, and some have no Python value.
            temporal = map(pyarrow.types.is_temporal, batch.schema.types)
            wanted = batch.select([index for index, is_date in enumerate(temporal) if not is_date])
            step = _rows_at_once(batch.schema)
            for start in range(0, len(batch), step):
                yield from map(without_nulls, wanted.slice(start, step).to_pylist())
    except pyarrow.ArrowException as error:
        raise OSError(str(error)) from None


def _rows_at_once(schema: Any) -> int:
    return _BATCH_ROWS_WITH_BYTES if any("binary" in str(kind) for kind in schema.types) else _BATCH_ROWS


def _batches(stream: IO[bytes], parquet: bool) -> Any:
    if parquet:  # with a buffer, a row group is read page by page instead of whole
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        return file.iter_batches(_rows_at_once(file.schema_arrow), use_threads=False)
    try:
        file = pyarrow.ipc.open_file(stream)
    except pyarrow.ArrowInvalid:  # `datasets` writes Arrow's stream format
        stream.seek(0)
        return pyarrow.ipc.open_stream(stream)
    return map(file.get_batch, range(file.num_record_batches))

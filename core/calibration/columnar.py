"""Rows of Parquet and Arrow files, a few at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from bitlathe.core.calibration.records import Record

_BATCH_ROWS = 256


def read_columnar(stream: IO[bytes], parquet: bool) -> Iterator[Record]:
    number = 0
    try:
        for batch in _batches(stream, parquet):
            # Dates and the like are never the text, and some have no Python value.
            batch = batch.select(
                [i for i, field in enumerate(batch.schema) if not pyarrow.types.is_temporal(field.type)]
            )
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    number += 1
                    yield Record(number, row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(str(error).rstrip(".")) from None


def _batches(stream: IO[bytes], parquet: bool) -> Iterator[Any]:
    if parquet:
        # With a buffer, a row group is read page by page instead of whole.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
        return
    is_feather = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_feather:
        file = pyarrow.ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(stream)

"""A file is sent in chunks, each with its own digest."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.federation.protocol import Refused
from oarlock.federation.transport.chunks import IncomingFile, manifest_of

pytestmark = pytest.mark.unit


@given(st.binary(min_size=1, max_size=50), st.binary(max_size=60), st.integers(0, 50))
def test_chunks_repair_whatever_lies_there_and_a_damaged_one_is_refused(content, junk, intact):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for module in ("protocol", "transport.chunks"):
            patch.setattr(f"oarlock.federation.{module}.CHUNK_BYTES", 8)
        (source := Path(folder, "source")).write_bytes(content)
        (target := Path(folder, "target")).write_bytes(content[:intact] + junk)
        incoming = IncomingFile(target, manifest_of(source))
        assert incoming.next_chunk >= min(intact, len(content)) // 8
        while not incoming.is_complete:
            right = content[8 * incoming.next_chunk :][:8]
            for wrong in (right[:-1], right + b"!", bytes([right[0] ^ 1]) + right[1:]):
                with pytest.raises(Refused):
                    (writer := incoming.begin(incoming.next_chunk)).write(wrong)
                    writer.finish()
            stale, writer = incoming.begin(incoming.next_chunk), incoming.begin(incoming.next_chunk)
            writer.write(right), writer.finish()
            with pytest.raises(Refused):
                stale.write(b"x")
        assert target.read_bytes() == content

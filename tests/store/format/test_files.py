import os

from dumpd.store.format.files import write_atomically


def test_a_file_is_whole_though_the_system_takes_few_bytes_and_few_chunks_at_a_time(tmp_path, monkeypatch):
    def write_a_little(descriptor, chunks):
        assert len(chunks) <= os.sysconf("SC_IOV_MAX")
        return os.write(descriptor, b"".join(chunks)[:1000])

    monkeypatch.setattr(os, "writev", write_a_little)
    chunks = [b"", memoryview(bytes(range(250)) * 10), *(bytes([at % 256]) * (at % 3) for at in range(3000)), b""]
    write_atomically(tmp_path / "file", chunks)
    assert (tmp_path / "file").read_bytes() == b"".join(chunks)

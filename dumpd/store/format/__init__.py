"""The files of a capture, as docs/reference.md describes them: records, segments, the journal and fingerprints."""

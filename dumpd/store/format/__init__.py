"""The files of a capture, as docs/format.md describes them: records, segments, the journal and fingerprints."""

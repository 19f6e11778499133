"""The control methods of SGLang's dumper, translated into dumpd's commands."""

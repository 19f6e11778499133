"""`dumpd replay`: checks each module of one capture against a reference model that is fed the captured inputs."""

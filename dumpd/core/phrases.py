"""The words by which dumpd knows what kind of problem a capture has, since a capture stores its problems as text.

Captures that are already stored hold these words too, so do not change them.
"""

EAGER = '"eager": true'
RAISE_QUEUE = "raise DUMPD_QUEUE_BYTES"
REACHED_MAX_BYTES = "reached max_bytes"
NO_ROOM_LEFT = "max_bytes or the disk left no room"
NOT_NEEDED = "not needed, or ran inside a fused kernel or a graph"
MATCHED_NOTHING = "matched nothing"

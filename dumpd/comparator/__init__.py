"""The comparator: match names, plan and assemble shards, measure, and judge."""

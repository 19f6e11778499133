"""What a comparison is asked, and the records that it answers with."""

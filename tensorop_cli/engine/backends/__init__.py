"""Where a tile is held and computed: on the host, or on a GPU."""

"""The simulator of one stream: the loop, the kinds of event, the disciplines and the FIFO shortcut."""

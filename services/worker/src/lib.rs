//! Handle the messages of an Offramp queue.

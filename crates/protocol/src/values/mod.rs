//! The stored layouts of `offramp-core`'s types. A released layout never changes: a type that needs
//! another gets a new version, and its `decode` goes on reading the old one.

mod batch_state;
mod cursors;
mod names;
mod progress;

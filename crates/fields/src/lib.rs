//! Names a part of a record, and reads it. Internal: nothing here is a stable API.
//!
//! The ingestor reads fields of every record, so text is borrowed from the record wherever it has
//! no escapes, and nothing beside a field is built.

mod field;
mod filter;
mod header;
mod pointer;
mod unreadable;
mod url_template;
mod value;

pub use field::Field;
pub use filter::{Condition, Filter};
pub use header::header_text;
pub use pointer::Pointer;
pub use unreadable::{Part, Unreadable};
pub use url_template::{URL_UNSAFE, UrlTemplate};
pub use value::Value;

//! What Offramp stores and sends. Internal: nothing here is a stable API, but the bytes are.
//!
//! Services meet only in these formats. This crate never knows where the bytes go, and decoding
//! never panics, whatever it is given.

mod confirmed;
mod id;
mod index;
pub mod letter;
mod mark;
mod origin;
mod owner;
mod presence;
mod problem;
mod record;
mod run;
mod scale;
mod seek;
pub mod status;
mod stored;

#[cfg(test)]
mod tests;

pub use confirmed::Confirmed;
pub use id::IdPrefix;
pub use mark::{MARK_LIMIT, decode_mark, encode_mark, fit_mark};
pub use origin::Origin;
pub use owner::Owner;
pub use presence::Process;
pub use problem::{Code, Problem, Severity, instant};
pub use record::{Header, Headers, Record, RecordWriter};
pub use scale::{Scale, ScaleEvent};
pub use seek::{Move, SeekAnswer, SeekRequest, SeekTarget};
pub use stored::{Error, Stored};

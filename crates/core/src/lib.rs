//! The rules of an Offramp queue. Internal: nothing here is a stable API.
//!
//! This crate never performs I/O and never reads a clock. Time and randomness arrive as
//! arguments and decisions leave as values, so every rule can be simulated from a seed.

mod batch;
mod breaker;
mod budget;
mod commit;
mod cursors;
mod event;
mod label;
mod names;
mod offsets;
mod pauses;
mod retry;
mod roster;
mod run;
mod scaling;
mod scheduler;
mod settings;
mod standing;
pub mod text;
mod time;
mod words;

pub use batch::{Charge, Entry, Fate, Index, Marks, Note, Reason};
pub use breaker::{Admission, Breaker, Probe};
pub use budget::{Budget, Usage};
pub use commit::{Cause, Commit, Found, Log, Mark, Start, Step, reconcile};
pub use cursors::{Admitted, Cursors, Labelling, Pass};
pub use event::{Action, CalledMessage, Event, Outcome, Report, Staged, UnsettledCall};
pub use label::{Label, key_hash};
pub use names::{BatchId, MessageRef, Partition, PayloadId, Token, TopicId, TraceContext};
pub use offsets::{Offset, Offsets};
pub use pauses::{Boundary, Pauses, Scope};
pub use roster::Roster;
pub use run::{Lane, Letter, Run, RunHeader, Ticket};
pub use scaling::{Load, ScalePolicy, Sizer, Wish, Wishes};
pub use scheduler::{
    Copying, Counts, Decisions, Explanation, Progress, Recall, Scheduler, Settings, Settling,
    Snapshot, Summary, Totals, Traced, Wait, Whereabouts,
};
pub use settings::{Delivery, OnFailure, Order, Priority, RetryPolicy, Rules};
pub use standing::Standing;
pub use time::Timestamp;
pub use words::count;

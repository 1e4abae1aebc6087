//! What PostgreSQL's errors mean for a message.

use std::error::Error;

use offramp_core::Outcome;
use offramp_runtime::describe;
use tokio_postgres::error::{DbError, Severity, SqlState};

use crate::Failure;

/// Why a transaction did not commit.
#[derive(Debug)]
pub(crate) struct Fault {
    /// For the message whose fault it is.
    pub outcome: Outcome,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The statement or the handler failed, and the connection is good.
    Plain,
    /// Another transaction was in the way.
    Contended,
    /// An earlier statement had failed, and the handler kept that to itself.
    Aborted,
    /// Prepared statements or the server's role have changed, so a new connection may do better.
    Outdated,
    /// The connection has ended, so a commit may or may not have happened.
    Lost,
}

impl Fault {
    pub fn retry(error: String) -> Self {
        Self { outcome: Outcome::Retry { after: None, error }, kind: Kind::Plain }
    }

    pub fn reject(error: String) -> Self {
        Self { outcome: Outcome::Reject { error }, kind: Kind::Plain }
    }

    pub fn text(&self) -> &str {
        self.outcome.error().unwrap_or_default()
    }

    fn of_server(error: &DbError, text: String) -> Self {
        let is_fatal = matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
        let code = error.code().code();
        let kind = match code {
            _ if is_fatal => Kind::Lost,
            "40P01" | "55P03" => Kind::Contended,
            "25P02" => Kind::Aborted,
            "25006" | "26000" | "42P05" => Kind::Outdated,
            // "Cached plan must not change result type" shares its code with all that is
            // unsupported, and its text may be translated.
            "0A000" if error.routine() == Some("RevalidateCachedQuery") => Kind::Outdated,
            _ => Kind::Plain,
        };
        let outcome = match code.get(..2) {
            _ if kind == Kind::Outdated => Outcome::Busy { after: None, error: text },
            Some("08" | "40" | "53" | "57" | "58") => Outcome::Busy { after: None, error: text },
            Some("22") => Outcome::Reject { error: text },
            _ => Outcome::Retry { after: None, error: text },
        };
        Self { outcome, kind }
    }
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let text = explain(&error);
        match error.as_db_error() {
            Some(error) => Self::of_server(error, text),
            None if is_disconnection(&error) => {
                Self { outcome: Outcome::Busy { after: None, error: text }, kind: Kind::Lost }
            }
            None => Self::retry(text),
        }
    }
}

/// A database error that the user's function passed on counts as it does for a statement.
impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        let outcome = failure.outcome();
        let Outcome::Retry { after: None, error: text } = &outcome else {
            return Self { outcome, kind: Kind::Plain };
        };
        let cause: &(dyn Error + 'static) = &*failure.cause;
        for cause in std::iter::successors(Some(cause), |&cause| cause.source()) {
            if let Some(error) = cause.downcast_ref::<DbError>() {
                return Self::of_server(
                    error,
                    format!("{text} (SQLSTATE {})", error.code().code()),
                );
            } else if cause.downcast_ref().is_some_and(is_disconnection) {
                let outcome = Outcome::Busy { after: None, error: text.clone() };
                return Self { outcome, kind: Kind::Lost };
            }
        }
        Self { outcome, kind: Kind::Plain }
    }
}

/// In one line, with the SQLSTATE.
pub(super) fn explain(error: &tokio_postgres::Error) -> String {
    let Some(error) = error.as_db_error() else { return describe(error) };
    let parts = [Some(error.message()), error.detail(), error.hint()];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    format!("{} (SQLSTATE {})", parts.join("; "), error.code().code())
}

/// Behind a pooler, another program may have left a statement of the same name. The next try has
/// another name.
pub(super) fn is_name_taken(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::DUPLICATE_PSTATEMENT)
}

pub(super) fn is_idle_timeout(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT)
}

fn is_disconnection(error: &tokio_postgres::Error) -> bool {
    error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>())
}

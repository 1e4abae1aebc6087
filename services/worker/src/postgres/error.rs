//! Classifies PostgreSQL's errors, mostly by SQLSTATE. Each error gets an outcome for the message
//! that caused it, and a kind from which the transaction runner decides what to do with the
//! connection and with the other messages.

use std::error::Error;

use offramp_core::Outcome;
use offramp_runtime::describe;
use tokio_postgres::error::{DbError, Severity, SqlState};

use crate::Failure;

/// Why a transaction did not commit.
#[derive(Debug)]
pub(crate) struct TransactionError {
    /// The outcome for the message that caused the error.
    pub outcome: Outcome,
    pub kind: TransactionErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransactionErrorKind {
    /// The statement or the handler failed, and the connection is still usable.
    Ordinary,
    /// A deadlock or a lock timeout: another transaction held a lock that this one needed.
    Contended,
    /// An earlier statement had failed, and the handler did not pass the error on.
    Aborted,
    /// A prepared statement is out of date or the server has become read-only, so a new connection
    /// may succeed.
    Outdated,
    /// The connection has ended, so a commit may or may not have happened.
    ConnectionLost,
}

impl TransactionError {
    pub fn retry(error: String) -> Self {
        Self {
            outcome: Outcome::Retry { after: None, error },
            kind: TransactionErrorKind::Ordinary,
        }
    }

    pub fn reject(error: String) -> Self {
        Self { outcome: Outcome::Reject { error }, kind: TransactionErrorKind::Ordinary }
    }

    pub fn text(&self) -> &str {
        self.outcome.error().unwrap_or_default()
    }

    fn from_db_error(error: &DbError, text: String) -> Self {
        let is_fatal = matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
        let code = error.code().code();
        let kind = match code {
            _ if is_fatal => TransactionErrorKind::ConnectionLost,
            "40P01" | "55P03" => TransactionErrorKind::Contended,
            "25P02" => TransactionErrorKind::Aborted,
            "25006" | "26000" | "42P05" => TransactionErrorKind::Outdated,
            // "Cached plan must not change result type" shares its code with every unsupported
            // feature, and its text may be translated, so recognize it by the routine that raised
            // it.
            "0A000" if error.routine() == Some("RevalidateCachedQuery") => {
                TransactionErrorKind::Outdated
            }
            _ => TransactionErrorKind::Ordinary,
        };
        // The transient classes are connection (08), rollback (40), resources (53), operator
        // intervention (57) and system error (58). Class 22 is bad data, which no retry can fix.
        let outcome = match code.get(..2) {
            _ if kind == TransactionErrorKind::Outdated => {
                Outcome::Busy { after: None, error: text }
            }
            Some("08" | "40" | "53" | "57" | "58") => Outcome::Busy { after: None, error: text },
            Some("22") => Outcome::Reject { error: text },
            _ => Outcome::Retry { after: None, error: text },
        };
        Self { outcome, kind }
    }
}

impl From<tokio_postgres::Error> for TransactionError {
    fn from(error: tokio_postgres::Error) -> Self {
        let text = explain(&error);
        match error.as_db_error() {
            Some(error) => Self::from_db_error(error, text),
            None if is_disconnection(&error) => Self {
                outcome: Outcome::Busy { after: None, error: text },
                kind: TransactionErrorKind::ConnectionLost,
            },
            None => Self::retry(text),
        }
    }
}

/// A database error that the user's function passed on is classified as a statement's would be.
impl From<Failure> for TransactionError {
    fn from(failure: Failure) -> Self {
        let outcome = failure.outcome();
        let Outcome::Retry { after: None, error: text } = &outcome else {
            return Self { outcome, kind: TransactionErrorKind::Ordinary };
        };
        let cause: &(dyn Error + 'static) = &*failure.cause;
        for cause in std::iter::successors(Some(cause), |&cause| cause.source()) {
            if let Some(error) = cause.downcast_ref::<DbError>() {
                return Self::from_db_error(
                    error,
                    format!("{text} (SQLSTATE {})", error.code().code()),
                );
            } else if cause.downcast_ref().is_some_and(is_disconnection) {
                let outcome = Outcome::Busy { after: None, error: text.clone() };
                return Self { outcome, kind: TransactionErrorKind::ConnectionLost };
            }
        }
        Self { outcome, kind: TransactionErrorKind::Ordinary }
    }
}

/// Describes the error in one line, with its SQLSTATE.
pub(super) fn explain(error: &tokio_postgres::Error) -> String {
    let Some(error) = error.as_db_error() else { return describe(error) };
    let parts = [Some(error.message()), error.detail(), error.hint()];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    format!("{} (SQLSTATE {})", parts.join("; "), error.code().code())
}

/// Whether the name of a prepared statement was already in use. Behind a connection pooler, another
/// program may have left it there. The next try gets another name.
pub(super) fn is_name_taken(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::DUPLICATE_PSTATEMENT)
}

pub(super) fn is_idle_timeout(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT)
}

fn is_disconnection(error: &tokio_postgres::Error) -> bool {
    error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>())
}

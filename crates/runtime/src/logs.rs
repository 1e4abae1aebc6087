//! Installs the global logger, which writes text or JSON to standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::traces::HANDLE_TARGET;
use crate::{LogFormat, Stderr, Tracing};

/// Libraries log only warnings and errors, since the services log their own connection state.
const DEFAULT_FILTER: &str = "warn,offramp=info";

/// Installs the logger. Only the first call in a process has an effect.
pub(crate) fn install(format: LogFormat, tracing: &Tracing) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.trim().is_empty());
    // The `handle` span puts the trace id in log lines, so it stays on whatever `RUST_LOG` says.
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into()).parse_lossy(
        format!("{},{HANDLE_TARGET}=error", wanted.as_deref().unwrap_or(DEFAULT_FILTER)),
    );
    let colour = io::stderr().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(colour).with_target(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let subscriber =
        tracing_subscriber::registry().with(lines.with_filter(filter)).with(tracing.layer());
    let _ = tracing::subscriber::set_global_default(subscriber);
}

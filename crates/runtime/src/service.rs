//! The list of Offramp's services, with their names on the command line and as binaries.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum)]
pub enum Service {
    /// Reads partitions and stages batches in Redis
    Ingestor,
    /// Decides what may run next
    Prioritizer,
    /// Calls the handler
    Worker,
    /// Commits offsets and writes dead letters
    Committer,
    /// Measures the backlog and publishes the wanted replicas
    LagMonitor,
    /// Starts and stops replicas
    Scaler,
    /// Serves the dashboard and the JSON API
    Console,
}

impl Service {
    pub const ALL: [Self; 7] = [
        Self::Ingestor,
        Self::Prioritizer,
        Self::Worker,
        Self::Committer,
        Self::LagMonitor,
        Self::Scaler,
        Self::Console,
    ];

    /// As on the command line: `lag-monitor`.
    pub fn name(self) -> &'static str {
        &self.program()["offramp-".len()..]
    }

    /// The name of its binary, and of its service in traces: `offramp-lag-monitor`.
    pub fn program(self) -> &'static str {
        match self {
            Self::Ingestor => "offramp-ingestor",
            Self::Prioritizer => "offramp-prioritizer",
            Self::Worker => "offramp-worker",
            Self::Committer => "offramp-committer",
            Self::LagMonitor => "offramp-lag-monitor",
            Self::Scaler => "offramp-scaler",
            Self::Console => "offramp-console",
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

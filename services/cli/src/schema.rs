//! `offramp schema`: prints the JSON Schema of the configuration file, for editors.

use crate::output;

/// Print the JSON Schema of the configuration, for editors
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  offramp schema > offramp.schema.json
  Then make this the first line of offramp.toml:  #:schema ./offramp.schema.json")]
pub struct Args {}

pub fn run(_: &Args) -> anyhow::Result<()> {
    output::line(format_args!("{:#}", offramp_config::schema()))
}

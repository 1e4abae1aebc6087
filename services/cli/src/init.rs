//! `offramp init`: writes a commented configuration file to start from.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Context;
use offramp_config::{DEFAULT_FILE, Error, TEMPLATE};

use crate::output;

/// Write a commented configuration file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  offramp init
  offramp init --config staging.toml")]
pub struct Args {
    /// The file to write
    #[arg(long, short, value_name = "FILE", env = "OFFRAMP_CONFIG", default_value = DEFAULT_FILE)]
    config: PathBuf,

    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (path, name) = (&args.config, args.config.display());
    let file = if args.force { File::create(path) } else { File::create_new(path) };
    if file.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
        let remedy = "name another with --config, or replace it with --force";
        return Err(Error::new(format!("{name} exists already; {remedy}")).into());
    }
    file.and_then(|mut file| file.write_all(TEMPLATE.as_bytes()))
        .with_context(|| format!("cannot write {name}"))?;
    let flag = if path == DEFAULT_FILE { String::new() } else { format!(" --config {name}") };
    output::line(format_args!(
        "Wrote {name}. Set your topic and handler in it, then:\n  \
         offramp check{flag}\n  offramp run{flag}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_existing_file_is_replaced_only_by_force() {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("offramp.toml");
        std::fs::write(&config, "mine").unwrap();
        assert!(run(&Args { config: config.clone(), force: false }).unwrap_err().is::<Error>());
        assert_eq!(std::fs::read_to_string(&config).unwrap(), "mine");
        run(&Args { config: config.clone(), force: true }).unwrap();
        assert_eq!(std::fs::read_to_string(&config).unwrap(), TEMPLATE);
    }
}

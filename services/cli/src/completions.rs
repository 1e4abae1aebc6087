//! `offramp completions`: prints a shell's completion script, generated from the argument parser.

use clap_complete::Shell;

use crate::output;

/// Print completions for a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(offramp completions bash)
  offramp completions zsh > \"${fpath[1]}/_offramp\"
  offramp completions fish > ~/.config/fish/completions/offramp.fish")]
pub struct Args {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: &Args, mut command: clap::Command) -> anyhow::Result<()> {
    // The generator panics if a write fails, so it writes to a buffer and not to standard output.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "offramp", &mut script);
    output::line(String::from_utf8_lossy(&script).trim_end())
}

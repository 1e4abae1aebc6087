//! The `offramp` command.

mod completions;
mod init;
mod lines;
mod output;
mod produce;
mod schema;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Run a Kafka topic as a work queue
#[derive(Parser)]
#[command(name = "offramp", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Args),
    Produce(produce::Args),
    Schema(schema::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    offramp_runtime::block_on(async {
        match cli.command {
            Command::Init(args) => init::run(&args),
            Command::Produce(args) => produce::run(args).await,
            Command::Schema(args) => schema::run(&args),
            Command::Completions(args) => completions::run(&args, Cli::command()),
        }
    })
}

//! The `offramp` command. It parses the arguments and calls the module of the chosen subcommand.

mod check;
mod clients;
mod completions;
mod dead;
mod demo;
mod drain;
mod fleet;
mod gate;
mod init;
mod lines;
mod message;
mod meter;
mod moment;
mod output;
mod pause;
mod produce;
mod run;
mod schema;
mod seek;
mod stand_ins;
mod status;
mod target;
mod until_drained;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

offramp_kafka::limit_unpacking!();

/// Run a Kafka topic as a work queue
#[derive(Parser)]
#[command(name = "offramp", version)]
#[command(after_help = "\
Examples:
  offramp demo                                     watch a sample workload
  offramp run --topic emails --http http://localhost:8000/send
  offramp init && offramp check && offramp run     with a configuration file
  offramp status --watch                           what holds each queue back")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Demo(demo::Args),
    Init(init::Args),
    Check(check::Args),
    Status(status::Args),
    Produce(produce::Args),
    Pause(pause::Pause),
    Resume(pause::Resume),
    Drain(drain::Args),
    Seek(seek::Args),
    Message(message::Args),
    Dead(dead::Args),
    Schema(schema::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    offramp_runtime::block_on(async |process| match cli.command {
        Command::Run(args) => run::run(process, args).await,
        Command::Demo(args) => demo::run(process, args).await,
        Command::Init(args) => init::run(&args),
        Command::Check(args) => check::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::Produce(args) => produce::run(args).await,
        Command::Pause(args) => pause::pause(args).await,
        Command::Resume(args) => pause::resume(args).await,
        Command::Drain(args) => drain::run(process, args).await,
        Command::Seek(args) => seek::run(process, args).await,
        Command::Dead(args) => dead::run(args).await,
        Command::Message(args) => message::run(args).await,
        Command::Schema(args) => schema::run(&args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
    })
}

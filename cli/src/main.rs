//! The `tranche` binary.

mod arguments;
mod demo;
mod follow;
mod jobs;
mod local;
mod progress;
mod show;
mod summary;

use arguments::{Arguments, Command};
use clap::Parser;
use summary::Exit;
use tranche_common::{Error, Result};
use tranche_proto::*;

#[tokio::main]
async fn main() {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            summary::print_refusal(&Error::invalid(error.kind().to_string()));
        }
        error.exit()
    });
    progress::log_to_stderr();
    let json = arguments.json;
    let exit = execute(arguments).await.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        if json {
            summary::print_refusal(&error);
        }
        Exit::of(&error)
    });
    // Tasks that are still busy are not waited for: whatever counts has been stored.
    std::process::exit(exit as i32);
}

async fn execute(Arguments { command, state, json }: Arguments) -> Result<Exit> {
    let connect = || local::start(state.as_deref());
    match command {
        Command::Copy { copy, start } => {
            let request = SubmitRequest { require_empty: true, ..start.request(jobs::settle(copy.job()?)?) };
            follow::run(connect().await?, request, json).await
        }
        Command::Run { job, start } => {
            let request = start.request(jobs::settle(jobs::read(&job)?)?);
            follow::run(connect().await?, request, json).await
        }
        Command::Plan { job } => {
            let job = Some(jobs::settle(jobs::read(&job)?)?);
            Ok(show::plan(&connect().await?.plan(PlanRequest { job }).await?.into_inner(), json))
        }
        Command::Ls { url } => {
            let connection = Some(jobs::connection(&url)?);
            Ok(show::entries(&connect().await?.browse(BrowseRequest { connection }).await?.into_inner().entries, json))
        }
        Command::Demo { folder } => demo::run(&folder, json).await,
        Command::Runs { limit } => {
            let page = ListRunsRequest { page_size: limit, ..ListRunsRequest::default() };
            Ok(show::runs(&connect().await?.list_runs(page).await?.into_inner().runs, json))
        }
        Command::Status { run } => {
            let run = connect().await?.get_run(GetRunRequest { run }).await?.into_inner().run;
            Ok(show::status(&run.unwrap_or_default(), json))
        }
    }
}

//! Starts a run and follows it to its end, or to Ctrl-C.

use tokio::signal::unix::{SignalKind, signal};
use tranche_common::{Error, Result};
use tranche_proto::{PauseRunRequest, Run, State, SubmitRequest, WatchRunRequest};

use crate::local::Client;
use crate::progress::Progress;
use crate::summary::{self, Exit};

pub async fn run(client: Client, request: SubmitRequest, json: bool) -> Result<Exit> {
    Ok(summary::conclude(&to_the_end(client, request).await?, json))
}

pub async fn to_the_end(mut client: Client, request: SubmitRequest) -> Result<Run> {
    let listen = |kind| signal(kind).map_err(|error| Error::failed(format!("cannot listen for signals: {error}")));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let mut id = None;
    let followed = async {
        let run = id.insert(client.submit(request).await?.into_inner().run).clone();
        watch(&mut client, run).await
    };
    tokio::select! {
        run = followed => return run,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    match id {
        Some(run) => Ok(client.pause_run(PauseRunRequest { run }).await?.into_inner().run.unwrap_or_default()),
        None => Ok(Run { state: State::Paused.into(), ..Run::default() }),
    }
}

async fn watch(client: &mut Client, run: String) -> Result<Run> {
    let mut views = client.watch_run(WatchRunRequest { run }).await?.into_inner();
    let mut progress = Progress::default();
    while let Some(view) = views.message().await? {
        let run = view.run.unwrap_or_default();
        progress.show(&run);
        if run.state() != State::Running {
            return Ok(run);
        }
    }
    Err(Error::passing("the coordinator hung up"))
}

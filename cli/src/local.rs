//! A coordinator and a worker inside this process, which talk gRPC over memory.

use std::path::PathBuf;

use futures::StreamExt;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint, Server};
use tranche_common::{Error, Result};
use tranche_coordinator::{Coordinator, store};
use tranche_proto::MAX_MESSAGE_BYTES;
use tranche_proto::run_service_client::RunServiceClient;

pub type Client = RunServiceClient<Channel>;

const PIPE_BYTES: usize = 256 << 10;

fn state_folder(state: Option<&str>) -> Result<PathBuf> {
    if state.is_some_and(|state| state.contains("://")) {
        return Err(Error::invalid("this version of Tranche keeps its state only in a folder"));
    }
    let own = || Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("tranche"));
    state
        .map(PathBuf::from)
        .or_else(own)
        .ok_or_else(|| Error::invalid("this user has no home folder. Name a folder with `--state`"))
}

pub async fn start(state: Option<&str>) -> Result<Client> {
    let coordinator = Coordinator::start(store::Sqlite::open(&state_folder(state)?).await?);
    let (dial, incoming) = mpsc::unbounded_channel();
    let incoming = UnboundedReceiverStream::new(incoming).map(Ok::<_, std::io::Error>);
    tokio::spawn(Server::builder().add_routes(coordinator.routes()).serve_with_incoming(incoming));
    let channel = Endpoint::from_static("http://in-memory").connect_with_connector_lazy(tower::service_fn(move |_| {
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        std::future::ready(dial.send(far).map(|()| TokioIo::new(near)).map_err(|_| "the coordinator has stopped"))
    }));
    // `parallelCopies` is the only limit.
    tokio::spawn(tranche_worker::work(channel.clone(), u32::MAX));
    Ok(Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

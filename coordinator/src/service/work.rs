//! What workers call.

use async_trait::async_trait;
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response};
use tranche_common::Error;
use tranche_proto::work_service_server::WorkService;
use tranche_proto::*;

use super::{Answer, Stream};
use crate::Coordinator;
use crate::scheduler::Order;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn encode(order: Order) -> Result<JoinResponse, Error> {
    let order = match order {
        Order::Grant(lease, task) => {
            join_response::Order::Grant(Grant { lease: Some(lease), task: serde_json::to_vec(&task)? })
        }
        Order::Revoke(lease) => join_response::Order::Revoke(lease),
        Order::Forget(run) => join_response::Order::Forget(run),
    };
    Ok(JoinResponse { order: Some(order) })
}

#[async_trait]
impl WorkService for Coordinator {
    type JoinStream = Stream<JoinResponse>;

    async fn join(&self, request: Request<JoinRequest>) -> Answer<Self::JoinStream> {
        let JoinRequest { worker, version, slots } = request.into_inner();
        if version != VERSION {
            return Err(Error::invalid(format!(
                "this worker is Tranche {version} and its coordinator {VERSION}. Run one version on both"
            ))
            .into());
        }
        let (sender, orders) = mpsc::unbounded_channel();
        let (actor, id, outbox) = (self.actor.clone(), worker.clone(), sender.clone());
        self.actor.tell(move |desk| {
            desk.scheduler.join(&id, slots);
            desk.workers.insert(id, outbox);
        });
        tokio::spawn(async move {
            sender.closed().await;
            actor.tell(move |desk| {
                desk.scheduler.leave(&worker);
                desk.workers.remove(&worker);
            });
        });
        Ok(Response::new(UnboundedReceiverStream::new(orders).map(|order| Ok(encode(order)?)).boxed()))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Answer<HeartbeatResponse> {
        let HeartbeatRequest { worker, leases } = request.into_inner();
        let lost = self.actor.call(move |desk| desk.scheduler.heartbeat(&worker, leases)).await?;
        Ok(Response::new(HeartbeatResponse { lost }))
    }

    async fn report(&self, request: Request<ReportRequest>) -> Answer<ReportResponse> {
        let ReportRequest { lease, report } = request.into_inner();
        let report = serde_json::from_slice(&report).map_err(Error::from)?;
        let accepted = self.actor.call(move |desk| desk.scheduler.report(&lease.unwrap_or_default(), report)).await?;
        Ok(Response::new(ReportResponse { accepted }))
    }

    async fn pace(&self, request: Request<PaceRequest>) -> Answer<PaceResponse> {
        let PaceRequest { lease, rows, bytes } = request.into_inner();
        let wait_ms = self.actor.call(move |desk| desk.scheduler.pace(&lease.unwrap_or_default(), rows, bytes)).await?;
        Ok(Response::new(PaceResponse { wait_ms }))
    }
}

//! A worker dials its coordinator, and runs the tasks that it is granted.

mod bad_rows;
mod copy;
mod link;
mod stores;
mod tasks;

use std::collections::HashMap;
use std::time::Duration;

use link::Link;
use stores::Stores;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;
use tranche_common::{Error, Result};
use tranche_proto::join_response::Order;
use tranche_proto::work_service_client::WorkServiceClient;
use tranche_proto::{Grant, HeartbeatRequest, JoinRequest, Lease, MAX_MESSAGE_BYTES};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// Works until the connection to the coordinator ends, which ends all its tasks too.
pub async fn work(channel: Channel, slots: u32) -> Result<()> {
    let mut client = WorkServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let worker = uuid::Uuid::new_v4().to_string();
    let join = JoinRequest { worker: worker.clone(), version: env!("CARGO_PKG_VERSION").into(), slots };
    let mut orders = client.join(join).await?.into_inner();
    let mut tasks: HashMap<Lease, AbortOnDropHandle<()>> = HashMap::new();
    let mut stores = Stores::default();
    let mut heartbeat = tokio::time::interval(HEARTBEAT_INTERVAL);
    heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            order = orders.message() => match order?.ok_or_else(|| Error::passing("the coordinator hung up"))?.order {
                Some(Order::Grant(Grant { lease: Some(lease), task })) => {
                    let link = Link::new(client.clone(), lease.clone());
                    let task = serde_json::from_slice(&task)?;
                    let ends = stores.of(&lease.run, &task);
                    tasks.insert(lease, AbortOnDropHandle::new(tokio::spawn(tasks::run(link, ends, task))));
                }
                Some(Order::Revoke(lease)) => drop(tasks.remove(&lease)),
                Some(Order::Forget(run)) => {
                    tasks.retain(|lease, _| lease.run != run);
                    stores.forget(&run);
                }
                _ => {}
            },
            _ = heartbeat.tick() => {
                tasks.retain(|_, task| !task.is_finished());
                let beat = HeartbeatRequest { worker: worker.clone(), leases: tasks.keys().cloned().collect() };
                for lease in client.heartbeat(beat).await?.into_inner().lost {
                    tasks.remove(&lease);
                }
            }
        }
    }
}

//! One task's line to the coordinator.

use std::time::Duration;

use tonic::transport::Channel;
use tranche_common::task::Report;
use tranche_common::{Error, Result};
use tranche_proto::work_service_client::WorkServiceClient;
use tranche_proto::{Lease, PaceRequest, ReportRequest};

#[derive(Clone)]
pub struct Link {
    client: WorkServiceClient<Channel>,
    pub lease: Lease,
}

impl Link {
    pub fn new(client: WorkServiceClient<Channel>, lease: Lease) -> Self {
        Self { client, lease }
    }

    /// Succeeds only if the coordinator has stored the report under a lease that held.
    pub async fn report(&mut self, report: &Report) -> Result<()> {
        let request = ReportRequest { lease: Some(self.lease.clone()), report: serde_json::to_vec(report)? };
        let accepted = self.client.report(request).await?.into_inner().accepted;
        if accepted { Ok(()) } else { Err(Error::passing("the lease no longer holds")) }
    }

    /// Waits for as long as the run's limits ask.
    pub async fn pace(&mut self, rows: u64, bytes: u64) -> Result<()> {
        let wait_ms =
            self.client.pace(PaceRequest { lease: Some(self.lease.clone()), rows, bytes }).await?.into_inner().wait_ms;
        if wait_ms > 0 {
            tokio::time::sleep(Duration::from_millis(wait_ms)).await;
        }
        Ok(())
    }
}

//! One task's line to the coordinator.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tranche_common::task::Report;
use tranche_common::{Error, Result};
use tranche_network::Line;
use tranche_proto::work_service_client::WorkServiceClient;
use tranche_proto::{Lease, PaceRequest, ReportRequest};

pub type Client = WorkServiceClient<Line>;

#[derive(Clone)]
pub struct Link {
    client: Client,
    pub lease: Lease,
    /// Cancelled when the worker wants to give the task back.
    pub leaving: CancellationToken,
}

impl Link {
    pub fn new(client: Client, lease: Lease) -> Self {
        Self { client, lease, leaving: CancellationToken::new() }
    }

    /// Succeeds only if the coordinator has stored the report under a lease that held.
    pub async fn report(&mut self, report: &Report) -> Result<()> {
        let request = ReportRequest { lease: Some(self.lease.clone()), report: serde_json::to_vec(report)? };
        let accepted = self.client.report(request).await?.into_inner().accepted;
        if accepted { Ok(()) } else { Err(Error::passing("the lease no longer holds")) }
    }

    /// Waits for as long as the run's limits ask.
    pub async fn pace(&mut self, rows: u64, bytes: u64) -> Result<()> {
        let (mut request, mut left_ms) = (PaceRequest { lease: Some(self.lease.clone()), rows, bytes }, u64::MAX);
        // It asks again each second, since the limits may have been lifted.
        while left_ms > 0 {
            left_ms = left_ms.min(self.client.pace(request.clone()).await?.into_inner().wait_ms);
            let step_ms = if self.leaving.is_cancelled() { return Ok(()) } else { left_ms.min(1000) };
            if step_ms > 0 {
                tokio::time::sleep(Duration::from_millis(step_ms)).await;
            }
            (request.rows, request.bytes, left_ms) = (0, 0, left_ms - step_ms);
        }
        Ok(())
    }
}

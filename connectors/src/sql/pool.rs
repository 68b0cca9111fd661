//! Keeps idle connections, so that a run opens no more than it uses at once.

use std::sync::{Arc, Mutex, PoisonError};

use tranche_common::Result;
use tranche_common::address::Address;

use super::{Intent, Session};

pub struct Pool<S> {
    pub address: Address,
    idle: Mutex<Vec<S>>,
}

impl<S: Session> Pool<S> {
    pub fn new(address: Address) -> Arc<Self> {
        Arc::new(Self { address, idle: Mutex::default() })
    }

    pub async fn get(&self, intent: Intent) -> Result<S> {
        while let Some(mut session) = self.pop() {
            // A server that was restarted must not cost a range one attempt for each idle connection.
            if session.execute("SELECT 1").await.is_ok() {
                return Ok(session);
            }
        }
        S::connect(&self.address, intent).await
    }

    /// Takes back a connection that is outside any transaction.
    pub fn put(&self, session: S) {
        if session.is_reusable() && !self.address.is_capped {
            self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(session);
        }
    }

    fn pop(&self) -> Option<S> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop()
    }
}

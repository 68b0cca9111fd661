//! The coordinator decides, and stores what it decided. It opens no source and no sink.

mod actor;
mod discard;
mod errands;
mod planning;
mod records;
mod scheduler;
mod service;
pub mod store;
mod submit;

use std::sync::Arc;

use actor::Actor;
use store::Store;
use tonic::service::Routes;

#[derive(Clone)]
pub struct Coordinator {
    actor: Actor,
    store: Arc<dyn Store>,
}

impl Coordinator {
    pub fn start(store: Arc<dyn Store>) -> Self {
        Self { actor: Actor::start(store.clone()), store }
    }

    /// The gRPC services for clients and for workers.
    pub fn routes(&self) -> Routes {
        service::routes(self)
    }
}

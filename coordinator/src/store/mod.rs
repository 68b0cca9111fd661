//! The places for state that need no connector.

#[cfg(feature = "etcd")]
mod etcd;
mod sqlite;

#[cfg(feature = "etcd")]
pub use etcd::Etcd;
pub use sqlite::Sqlite;

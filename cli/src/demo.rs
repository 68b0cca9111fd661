//! Makes a sample shop in SQLite, and copies it to Parquet.

use std::path::Path;

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, SqliteConnection};
use tranche_common::{Error, Result};
use tranche_proto::{Job, Mode, Settings, SubmitRequest};

use crate::summary::Exit;
use crate::{follow, jobs, local};

async fn make_sample(file: &Path) -> sqlx::Result<()> {
    let mut connection =
        SqliteConnection::connect_with(&SqliteConnectOptions::new().filename(file).create_if_missing(true)).await?;
    sqlx::raw_sql(include_str!("demo.sql")).execute(&mut connection).await?;
    connection.close().await
}

pub async fn run(folder: &Path, json: bool) -> Result<Exit> {
    let (sample, lake, state) = (folder.join("shop.db"), folder.join("lake"), folder.join("state"));
    std::fs::create_dir_all(folder)
        .map_err(|error| Error::file(format!("cannot create {}", folder.display()), &error))?;
    eprintln!("Making a sample shop in {}", sample.display());
    make_sample(&sample).await.map_err(|error| Error::failed(format!("cannot write {}: {error}", sample.display())))?;
    let job = jobs::settle(Job {
        source: format!("sqlite://{}", sample.display()),
        sink: lake.display().to_string(),
        settings: Some(Settings { mode: Some(Mode::Replace.into()), ..Settings::default() }),
        ..Job::default()
    })?;
    let request = SubmitRequest { job: Some(job), ..SubmitRequest::default() };
    let exit = follow::run(local::start(state.to_str()).await?, request, json).await?;
    if exit == Exit::Done {
        eprintln!(
            "The Parquet files are in {}. For your own data: tranche copy postgres://USER@HOST/DATABASE ./lake/",
            lake.display()
        );
    }
    Ok(exit)
}

apiVersion: v2
name: tranche
description: Coordinators and workers of a Tranche cluster
version: 0.2.0
appVersion: 0.2.0

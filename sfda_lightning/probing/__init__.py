"""Linear probes of extracted features, which triage and the audit share."""

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [../alerts.yaml]

scrape_configs:
  - job_name: watchnext
    authorization: {credentials_file: /run/secrets/view_key}
    # Compose's name for the service has one address for each replica.
    dns_sd_configs: [{names: [service], type: A, port: 3000}]

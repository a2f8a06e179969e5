# Envoy in front of vLLM pods, with `kvfold serve --picker-port 9002` choosing for it.
#   envoy -c envoy.yaml
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
      per_connection_buffer_limit_bytes: 16777216  # long prompts pass the default
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                stream_idle_timeout: 1800s
                route_config:
                  virtual_hosts:
                    - name: pods
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: pods, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: {envoy_grpc: {cluster_name: kvfold}}
                      failure_mode_allow: false  # the picker also keeps clients from the pods' admin routes
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        # FULL_DUPLEX_STREAMED lets kvfold check its predictions and count tenants'
                        # tokens, at a cost for each chunk.
                        response_body_mode: NONE
                        response_trailer_mode: SEND  # so that a request counts as load until it ends
                      metadata_options:
                        receiving_namespaces: {untyped: [envoy.lb]}
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: kvfold
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: kvfold
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      health_checks:  # so that a picker which stops, of several, costs no request
        - grpc_health_check: {service_name: readiness}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 1s
          unhealthy_threshold: 1
          healthy_threshold: 1
      circuit_breakers: &roomy  # each open request has a stream to the picker, and one to its pod
        thresholds: [{max_connections: 40000, max_pending_requests: 40000, max_requests: 40000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}

    - name: pods
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      # By metadata and not by header, which a client could send too.
      original_dst_lb_config:
        metadata_key: {key: envoy.lb, path: [{key: x-gateway-destination-endpoint}]}
      circuit_breakers: *roomy
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 4s}  # vLLM closes an idle connection after 5
          explicit_http_config: {http_protocol_options: {}}

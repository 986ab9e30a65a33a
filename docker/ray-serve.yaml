# serve run docker/ray-serve.yaml
# Every node needs warmchat with its ray extra, and WARMCHAT_REDIS_URL and WARMCHAT_API_KEY in its environment.

proxy_location: EveryNode
http_options:
  host: 0.0.0.0  # on any address but loopback, replicas start only with auth or no_auth
  port: 8000
  # Leave request_timeout_s unset: it would cut sockets off too.

logging_config:
  enable_access_log: false

applications:
  - name: warmchat
    route_prefix: /
    import_path: warmchat.ray_serve:build
    args:  # any flag of `warmchat serve`, with underscores
      model: HuggingFaceTB/SmolLM2-360M-Instruct
    deployments:
      - name: replica
        ray_actor_options:
          num_gpus: 1  # 0 on CPUs
          num_cpus: 2  # and as many threads

        # An open socket is an ongoing request, whether or not a reply is running on it.
        max_ongoing_requests: 4096
        autoscaling_config:
          min_replicas: 2  # so that one is there to carry a reply on
          max_replicas: 8
          target_ongoing_requests: 200
          upscale_delay_s: 30
          downscale_delay_s: 900  # a replica takes its warm cache with it

        request_router_config:
          request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter

        health_check_period_s: 2
        health_check_timeout_s: 5
        graceful_shutdown_wait_loop_s: 0.2
        graceful_shutdown_timeout_s: 15

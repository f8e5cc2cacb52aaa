apiVersion: v2
name: relayd
description: One private DERP region and peer relay, with a pod on each of several nodes
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"

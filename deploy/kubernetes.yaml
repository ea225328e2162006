# One server on one card, for Kubernetes 1.30 or newer. This file has not been applied to a cluster.
#   kubectl create secret generic jaxserve --from-literal=API_KEY=... --from-literal=HF_TOKEN=...
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet  # so that each replica keeps a volume of its own
metadata:
  name: jaxserve
spec:
  replicas: 1
  serviceName: jaxserve
  selector:
    matchLabels: {app: jaxserve}
  template:
    metadata:
      labels: {app: jaxserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 140  # the pause of preStop, the drain, and 5 s to exit, with room to spare
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        # By default each mount would make the compile cache writable by the group, and the server refuses such a one.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: jaxserve
          image: jaxserve  # built from deploy/Dockerfile, and pushed to your registry
          args: [meta-llama/Llama-3.1-8B-Instruct, --drain-timeout=120, --json-output]
          envFrom:
            - secretRef: {name: jaxserve}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: data, mountPath: /data}  # the weights and the compile cache
          startupProbe:  # the server is live once it has its tokenizer, however long the weights then take
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # for the Service to stop sending calls here before they are refused
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector: {app: jaxserve}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001, appProtocol: kubernetes.io/h2c}

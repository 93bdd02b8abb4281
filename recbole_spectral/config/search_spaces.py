"""The default search spaces of RecBole's most common models, in hyper.test notation."""

_DROPOUT = "choice [0,0.1,0.3,0.5,0.7]"
_TEMPERATURE = "choice [0.05,0.1,0.2,0.5,1.0]"
_LEARNING_RATE = {"learning_rate": "choice [0.0005,0.001,0.002,0.005,0.01,0.02]"}
_WEIGHT_DECAY = {"weight_decay": "choice [0,1e-7,1e-6,1e-5,1e-4]"}
_GRAPH = _LEARNING_RATE | {
    "n_layers": "choice [1,2,3,4]",
    "reg_weight": "choice [1e-5,1e-4,1e-3,1e-2,0.1]",
}
_AUTOENCODER = _LEARNING_RATE | {
    "dropout_prob": _DROPOUT,
    "latent_dimension": "choice [64,128,256,512]",
}
_TRANSFORMER = _LEARNING_RATE | {
    "n_layers": "choice [1,2,3]",
    "n_heads": "choice [1,2,4]",
    "hidden_dropout_prob": _DROPOUT,
    "attn_dropout_prob": _DROPOUT,
}

BUILTIN_SEARCH_SPACES = {
    "ADMMSLIM": {"lambda1": "choice [0.1,1,3,10,30]", "lambda2": "choice [10,50,200,1000,5000]"},
    "BERT4Rec": _TRANSFORMER,
    "BPR": _LEARNING_RATE | _WEIGHT_DECAY | {"embedding_size": "choice [32,64,128,256]"},
    "EASE": {"reg_weight": "choice [10,30,100,250,500,1000,3000,10000]"},
    "GCMC": _LEARNING_RATE | {"dropout_prob": _DROPOUT, "gcn_output_dim": "choice [128,256,500]"},
    "GRU4Rec": _LEARNING_RATE | {"dropout_prob": _DROPOUT, "hidden_size": "choice [64,128,256]"},
    "ItemKNN": {"k": "choice [10,25,50,100,200,400,800]", "shrink": "choice [0,1,5,20,100]"},
    "LightGCN": _GRAPH,
    "MultiDAE": _AUTOENCODER,
    "MultiVAE": _AUTOENCODER | {"anneal_cap": "choice [0,0.1,0.2,0.5,1.0]"},
    "NCL": _GRAPH | {"ssl_temp": _TEMPERATURE, "ssl_reg": "choice [1e-8,1e-7,1e-6]"},
    "NeuMF": _LEARNING_RATE | _WEIGHT_DECAY | {"dropout_prob": _DROPOUT},
    "NGCF": _LEARNING_RATE | {"message_dropout": _DROPOUT, "reg_weight": _GRAPH["reg_weight"]},
    "RecVAE": _LEARNING_RATE
    | {"dropout_prob": _DROPOUT, "gamma": "choice [0.001,0.005,0.01,0.05]"},
    "SASRec": _TRANSFORMER,
    "SGL": {
        **_GRAPH,
        "ssl_tau": _TEMPERATURE,
        "ssl_weight": "choice [0.005,0.01,0.05,0.1,0.5]",
        "drop_ratio": "choice [0.1,0.2,0.3]",
    },
    "SLIMElastic": {
        "alpha": "choice [0.001,0.01,0.05,0.2,1]",
        "l1_ratio": "choice [0.001,0.01,0.1,0.5]",
    },
}
